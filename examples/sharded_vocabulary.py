"""Cross entropy over logits sharded by vocabulary.

torchrun --standalone --nproc-per-node 2 examples/sharded_vocabulary.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import torch_mxops as mx


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    whole, target = torch.randn(8, 50257).bfloat16(), torch.randint(50257, (8,))

    logits = distribute_tensor(whole, mesh, [Shard(1)]).requires_grad_()
    loss = mx.cross_entropy(logits, target)
    loss.backward()
    placements = logits.grad.placements  # type: ignore[union-attr]
    print(
        f"rank {dist.get_rank()}: loss {loss.item():.5f} "
        f"(unsharded {mx.cross_entropy(whole, target):.5f}), gradient {placements}"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
