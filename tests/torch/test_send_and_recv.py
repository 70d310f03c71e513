"""Send and Recv between two ranks, eagerly and under Inductor."""

import torch
import torch.distributed as dist

from ranks import on_ranks
from samples import ours


def there_and_back():
    """Rank 1 doubles what it gets, and its function has neither an input nor a result."""
    torch._inductor.config.fallback_by_default = True
    dist.init_process_group("gloo")
    there, back = {"world_size": 2, "root": 0}, {"world_size": 2, "root": 1}

    def ask(x):
        ours.send(x, **there)
        ours.send(x > 2, **there)
        return ours.recv(x, **back, dtype="uint8", shape=[-1, 3])

    def answer():
        x = ours.recv(**there, dtype="uint8", shape=[2, 3])
        mask = ours.recv(**there, dtype="bool", shape=[2, 3])
        ours.send(x * mask * 2, **back)

    x = torch.arange(6, dtype=torch.uint8).view(2, 3)
    for wrap in (lambda function: function, torch.compile(fullgraph=True)):
        if dist.get_rank():
            wrap(answer)()
        else:
            assert wrap(ask)(x).tolist() == [[0, 0, 0], [6, 8, 10]]
    dist.destroy_process_group()


def test_a_tensor_goes_there_and_back():
    on_ranks(2, there_and_back)
