"""As gunicorn does: the workers are forked first, and each then loads the app."""

import os

for _ in range(2):
    if not os.fork():
        import torch_otel

        torch_otel.instrument()
        for _ in range(5):
            with torch_otel.step():
                pass
        raise SystemExit
os.wait()
os.wait()
