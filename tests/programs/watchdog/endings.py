"""Takes five steps, of which the last fails, and then ends as the argument says."""

import contextlib
import multiprocessing
import sys

import torch_otel


def train():
    torch_otel.instrument()
    for number in range(5):
        with torch_otel.step():
            if number == 4:
                raise ValueError("converged")  # line: raised


def main(ending):
    if ending in ("fork", "spawn"):
        child = multiprocessing.get_context(ending).Process(target=train)
        child.start()
        child.join()
        return
    try:
        train()
    except ValueError:
        if ending == "exit 0":
            sys.exit(0)
        elif ending == "exit 1":
            sys.exit(1)
        elif ending.startswith("raise"):
            raise SystemExit(int(ending[-1])) from None
        elif ending == "caught exit":
            with contextlib.suppress(SystemExit):
                type("App", (), {"quit": sys.exit})().quit(1)
        elif ending == "serve on":
            print(torch_otel.flush(120), flush=True)
            input()
    if ending == "uninstrument":
        torch_otel.uninstrument()


if __name__ == "__main__":
    main(sys.argv[1])
