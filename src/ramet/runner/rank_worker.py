"""A rank other than the first: it runs whatever the first tells it to."""

import pickle
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from typing import Any

import torch

from ramet.api.errors import ModelError
from ramet.runner.core import Runner
from ramet.runner.device import choose_device
from ramet.runner.rank_group import RankGroup


@dataclass(frozen=True, slots=True)
class RankTicket:
    """All that a process needs in order to join an engine as one of its ranks."""

    rank: int
    device: str
    address: tuple[str, int]
    key: bytes  # Nobody without it is listened to.


def run_rank(ticket: RankTicket) -> None:
    """Returns when the engine closes or its process dies."""
    with Client(ticket.address, authkey=ticket.key) as link, suppress(EOFError, ConnectionError):
        try:
            options, folder, store_port = link.recv()
            options = options.replace(device=ticket.device)
            device, ranks = choose_device(ticket.device), options.tensor_parallel_size
            link.send(None)  # Nothing that fails from here on leaves the others waiting for ever.
            group = RankGroup.join(ticket.address[0], store_port, ticket.rank, ranks, device)
            with (
                closing(group),
                closing(Runner(options, folder, group.shard, group.least)) as runner,
            ):
                link.send(None)
                _obey(link, runner, group)
        except (EOFError, ConnectionError):
            raise
        except Exception as error:
            link.send(f"{type(error).__name__}: {error}")


def _obey(link: "Connection[Any, Any]", runner: Runner, group: RankGroup) -> None:
    while True:
        command, *arguments = link.recv()
        if command == "forward":
            plan, launched = arguments[0], runner.forward(arguments[0])
        elif command == "sample":
            runner.sample(plan, launched, *arguments)
        elif command == "write_weight":
            name, shape, dtype = arguments
            tensor = group.broadcast(torch.empty(shape, dtype=dtype, device=runner.device))
            with suppress(ModelError):  # The first rank finds the same fault, and reports it.
                runner.write_weight(name, tensor)
        else:
            getattr(runner, command)(*arguments)
            link.send(None)


if __name__ == "__main__":
    run_rank(pickle.load(sys.stdin.buffer))
