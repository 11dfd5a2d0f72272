"""`python -m torch_otel`, which is the `torch-otel` command."""

from torch_otel_exporters import standard_library

if __name__ == "__main__":
    with standard_library.preferred():  # the working folder is on the path
        from .cli import main

        raise SystemExit(main())
