"""Loads data in workers that start by the method given, and prints how many couriers run."""

import sys

import couriers
import torch

import torch_otel

torch_otel.instrument()


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        with torch_otel.span("item", {"index": index}):
            return torch.ones(2)


if __name__ == "__main__":
    function = torch.compile(lambda x: x * 2, backend="eager")
    function(torch.ones(1, 2))
    with torch_otel.span("epoch"):
        for batch in torch.utils.data.DataLoader(
            Data(), num_workers=2, multiprocessing_context=sys.argv[1]
        ):
            function(batch)
            print(couriers.count())
