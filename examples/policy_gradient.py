"""A policy-gradient loss with an entropy bonus, in plain torch and with one fused call."""

import itertools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mxops as mx

BATCH, TOKENS, VOCABULARY, TEMPERATURE, BONUS = 4, 128, 50257, 0.8, 0.01


def plain_loss(logits: Tensor, tokens: Tensor, advantage: Tensor) -> Tensor:
    log_p = (logits[:, :-1].float() / TEMPERATURE).log_softmax(-1)
    chosen = log_p.gather(-1, tokens[:, 1:, None]).squeeze(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return -(advantage * chosen + BONUS * entropy).sum()


def fused_loss(logits: Tensor, tokens: Tensor, advantage: Tensor) -> Tensor:
    # Shift the tokens rather than slice the logits: a slice's backward makes a full-size copy.
    following = F.pad(tokens[:, 1:], (0, 1), value=-100)
    chosen, entropy = mx.log_prob(logits, following, temperature=TEMPERATURE, return_entropy=True)
    return -(advantage * chosen + BONUS * entropy).sum()


def peak_bytes(work: Callable[[], object]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    changes = sorted(
        (event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"
    )
    return max(itertools.accumulate(size for _, size in changes))


def main() -> None:
    torch.manual_seed(0)
    logits = (torch.randn(BATCH, TOKENS, VOCABULARY) * 2).bfloat16().requires_grad_()
    inputs = logits, torch.randint(VOCABULARY, (BATCH, TOKENS)), torch.randn(BATCH, 1)
    results = []
    for loss in (plain_loss, fused_loss):

        def step(loss: Callable[..., Tensor] = loss) -> tuple[Tensor, Tensor]:
            value = loss(*inputs)
            return value.detach(), torch.autograd.grad(value, logits)[0]

        peak = peak_bytes(step) / logits.nbytes
        start = time.perf_counter()
        results.append(step())
        print(
            f"{loss.__name__}: {(time.perf_counter() - start) * 1e3:6.1f} ms, "
            f"peak extra memory {peak:.2f}x the logits, loss {results[-1][0]:.3f}"
        )
    plain, fused = (gradient.float() for _, gradient in results)
    print(f"the gradients differ by {(plain - fused).norm() / plain.norm():.1e} of their norm")


if __name__ == "__main__":
    main()
