"""Hugging Face's `generate()` and `Trainer`, on inputs of varying length."""

import sys
import time

import torch
import transformers


def wait(*_):
    """Gives each step a set length, so that a busy machine does not make one trial slower."""
    time.sleep(0.2)


config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
if sys.argv[1] == "generate":
    model.eval().forward = torch.compile(model.forward, backend="eager")
    model.register_forward_pre_hook(wait)
    for length in (5, 9, 7, 12):
        model.generate(
            torch.randint(3, 32, (1, length)), max_new_tokens=6, min_new_tokens=6, do_sample=False
        )
else:
    rows = [torch.randint(3, 32, (4 + number % 7,)) for number in range(22)]

    def collate(batch):
        wait()
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        return {"input_ids": ids, "labels": ids.clone()}

    options = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "report_to": [],
        "save_strategy": "no",
    }
    arguments = transformers.TrainingArguments(
        "out", torch_compile_backend="eager", use_cpu=True, **options
    )
    transformers.Trainer(model, arguments, data_collator=collate, train_dataset=rows).train()
