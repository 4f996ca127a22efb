"""A training step of an unchanged Hugging Face model on the CPU, stock and inside accelerate().

pip install transformers
python examples/accelerate_model.py [gpt2 | encoder | vit]
"""

import contextlib
import statistics
import sys
import time
from typing import Any

import torch
import transformers

import torch_mxops as mx

MODELS = {
    "gpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "encoder": ("distilbert/distilbert-base-uncased", transformers.AutoModelForMaskedLM),
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
}


def batch_for(kind: str, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    if kind == "vit":
        return {"pixel_values": torch.randn(1, 3, 224, 224).to(dtype), "labels": torch.tensor([1])}
    tokens = torch.randint(1000, 20000, (1, 32))
    return {"input_ids": tokens, "labels": tokens}


def step(model: Any, batch: dict[str, torch.Tensor], accelerated: bool) -> tuple[float, float]:
    model.zero_grad()
    start = time.perf_counter()
    with mx.accelerate() if accelerated else contextlib.nullcontext():
        loss = model(**batch).loss
    loss.backward()
    return time.perf_counter() - start, loss.item()


def main() -> None:
    kind = sys.argv[1] if len(sys.argv) > 1 else "gpt2"
    name, loader = MODELS[kind]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        # eval() turns dropout off, so that the losses can be compared.
        model, batch = loader.from_pretrained(name, dtype=dtype).eval(), batch_for(kind, dtype)
        runs: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        for accelerated in [False, True] * 5:
            if sum(seconds for seconds, _ in runs[accelerated]) < 5:
                runs[accelerated].append(step(model, batch, accelerated))
        for accelerated, results in runs.items():
            seconds, loss = map(statistics.median, zip(*results, strict=True))
            how = "accelerated" if accelerated else "stock"
            print(f"{dtype!s:15} {how:12} {seconds:7.3f} s   loss {loss:.4f}")


if __name__ == "__main__":
    main()
