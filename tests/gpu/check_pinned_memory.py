"""Checks `pin_memory` on a machine with a CUDA GPU: `python tests/gpu/check_pinned_memory.py`."""

import numpy as np
import torch
from torch.utils.data._utils import pin_memory

from potluck import DataLoader


class Filled:
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        return {
            "index": index,
            "tensor": torch.full((256, 256), index),
            "array": np.full(999, index),
        }


def collate(samples):
    return torch.utils.data.default_collate(samples)


def count_late_pinning():
    """Count the tensors that were not pinned as they arrived, and so are copied again."""
    late, original = [], pin_memory.pin_memory

    def counting(data, device=None):
        if isinstance(data, torch.Tensor) and not data.is_pinned():
            late.append(data.shape)
        return original(data, device)

    pin_memory.pin_memory = counting
    return late


def check(late, **options):
    loader = DataLoader(Filled(), 8, shuffle=True, pin_memory=True, **options)
    for _ in range(2):
        late.clear()
        copies = []
        for batch in loader:
            assert all(tensor.is_pinned() for tensor in batch.values())
            # The copies wait behind this kernel, long after the batch is dropped.
            torch.cuda._sleep(20_000_000)
            on_gpu = {name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()}
            copies.append((batch["index"].tolist(), on_gpu))
        assert not torch.cuda.current_stream().query(), "the copies were not left pending"
        for indices, on_gpu in copies:
            for tensor in on_gpu.values():
                assert (tensor.reshape(8, -1).cpu() == torch.tensor(indices)[:, None]).all()
        assert sorted(index for indices, _ in copies for index in indices) == list(range(1024))
    print(
        f"{options}: intact; {len(late)} of {3 * len(copies)} tensors were pinned by a second copy"
    )
    assert not options or len(late) < len(copies) // 2


if __name__ == "__main__":
    late = count_late_pinning()
    check(late)
    check(late, num_workers=2)
    check(late, num_workers=2, share="pinned")
    check(late, num_workers=2, share="pinned", collate_fn=collate)
