"""`torch-otel doctor --device`, with the test device loaded if it is the one in use."""

import sys

import accelerator

from torch_otel.cli import main

if accelerator.simulated:
    # The check allows the host 5% of the work's time to launch it and to wake up: here, 200 ms.
    accelerator.simulated.set_operator_time(50_000_000)
sys.exit(main(["doctor", "--device"]))
