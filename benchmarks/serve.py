"""`qdequant serve` under load, beside llama-server and `Model.complete`. Needs 5 GB in the temporary folder."""

import argparse
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import qdequant
from benchmarks import serve_peer, serve_targets, servers, shaped_models
from benchmarks.load import run_load
from benchmarks.record import Row
from benchmarks.report import Options, Table
from benchmarks.serve_work import SAMPLING, SCHEMA, SPEED, Work
from benchmarks.servers import Server
from qdequant.device import get_backend

SHAPE = "llama-8b"
PARTS = ("clients", "complete", "schema")
_STAGES, _DROPPED_ONE_IN = 10, 10
_SECONDS_TO_IDLE = 30


class Plan(NamedTuple):
    parts: Sequence[str] = PARTS
    clients: Sequence[int] = (1, 8, 32, 64)
    """The most of them is also compared with `Model.complete`."""
    schema_clients: Sequence[int] = (1, 32)
    endurance_clients: int = 256
    endurance_requests: int = 20_000
    flags: Sequence[str] = ()
    """Those of `qdequant serve`, which is otherwise timed at its defaults, but without speculation."""
    peer_flags: Sequence[str] | None = None
    """Those of llama-server, in place of a search for the best."""


def run(path: Path, work: Work, plan: Plan, peer: Path | None) -> Iterator[Table]:
    """Gives each table as soon as it is known. Only one program has the GPU at a time."""
    ours = Table("clients", f"qdequant serve, on {work}.")
    schema = Table("schema", "The same with a JSON schema.")
    theirs = Table("llama-server", "llama-server on the same work, at the settings that gave the most tokens a second.")
    library = Table("complete", "Model.complete on the same work.")
    counts = {"clients": plan.clients, "complete": [max(plan.clients)], "schema": plan.schema_clients}
    with servers.qdequant_serve(path, ["--speculate", "none", *plan.flags]) as server:
        for clients in sorted({count for part in plan.parts for count in counts.get(part, ())}):
            ours.rows.append({"clients": clients} | work.measure(server, clients))
        if ours.rows:
            yield ours
        if "schema" in plan.parts:
            schema.rows += [{"clients": count} | work.measure(server, count, SCHEMA) for count in plan.schema_clients]
            yield schema
    if peer and "clients" in plan.parts:
        trials = Table("trials", "llama-server's tokens a second at each setting, in one round. A blank is a failure.")
        for clients in plan.clients:
            row, tried = serve_peer.measure(peer, path, work, clients, plan.peer_flags)
            theirs.rows.append(row)
            trials.rows += tried
        yield from (trials, theirs)
    if "complete" in plan.parts:
        library.rows.append(complete_speed(path, work, max(plan.clients)))
        yield library
    yield serve_targets.of_serve(ours.rows, theirs.rows, library.rows, schema.rows)


def run_endurance(path: Path, work: Work, plan: Plan) -> Iterator[Table]:
    caption = f"{plan.endurance_clients} clients, who drop one request in {_DROPPED_ONE_IN} half way, on {work}."
    with servers.qdequant_serve(path, plan.flags) as server:
        stages = list(endurance(server, work, plan.endurance_clients, plan.endurance_requests))
    yield from (Table("stages", caption, stages), serve_targets.of_endurance(stages))


def complete_speed(path: Path, work: Work, sequences: int) -> Row:
    """The prompts are ids before the clock starts, and the second of two calls is timed."""
    capacity = 2 * sequences * (work.prompt_tokens + work.reply_tokens)
    with qdequant.Model(path, capacity=capacity, max_sequences=sequences, speculate=None) as model:
        for count in sequences, work.num_requests(sequences):
            prompts, start = [model.chat_prompt(work.messages()) for _ in range(count)], time.perf_counter()
            completions = model.complete(prompts, max_tokens=work.reply_tokens, stop=(), **SAMPLING)
            speed = sum(len(completion.tokens) for completion in completions) / (time.perf_counter() - start)
    return {"clients": sequences, SPEED: speed}


def endurance(server: Server, work: Work, clients: int, count: int) -> Iterator[Row]:
    """A row for each stage, after which the server must come to rest."""
    half = work.reply_tokens // 2
    for stage in range(_STAGES):
        numbers = range(count * stage // _STAGES, count * (stage + 1) // _STAGES)
        requests = (work.request()._replace(leave_after=None if n % _DROPPED_ONE_IN else half) for n in numbers)
        load = run_load(server.port, requests, clients)
        faults = [fault for reply in load.replies if (fault := work.fault(reply))]
        yield {
            "clients": clients,
            "requests": numbers.stop,
            "seconds": load.seconds,
            "dropped": sum(reply.was_dropped for reply in load.replies),
            "errors": len(faults),
            "sequences left": _sequences_left(server),
            "host MiB": server.resident_bytes() / 2**20,
            "free GPU MiB": get_backend().memory.free_bytes() / 2**20,
            "first error": next(iter(faults), None),
        }


def _sequences_left(server: Server) -> int:
    """How many the server still has once all clients have gone. The last one's leaving takes a step to be seen."""
    deadline = time.monotonic() + _SECONDS_TO_IDLE
    while True:
        metrics = dict(line.rsplit(" ", 1) for line in server.ask("/metrics").decode().splitlines())
        left = sum(int(float(metrics[f"qdequant_sequences_{state}"])) for state in ("running", "waiting"))
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.05)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    from benchmarks import machine  # here, since it imports CuPy

    work = Work(shaped_models.SHAPES[SHAPE].vocabulary, arguments.prompt, arguments.reply, arguments.rounds)
    plan = Plan(**{name: value for name, value in vars(arguments).items() if name in Plan._fields})
    record = machine.new_record(Options(ggml=arguments.ggml))
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        path = shaped_models.write(SHAPE, Path(folder, "model.gguf"), arguments.vectors, has_vocabulary=True)
        name = "endurance" if arguments.endurance else "serve"
        for table in run_endurance(path, work, plan) if arguments.endurance else run(path, work, plan, arguments.ggml):
            print(f"\n{table.markdown()}", flush=True)
            record.tables.append(table)
            record.save(arguments.out / f"{name}.json")  # so that a run that is cut short keeps its tables


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    add = parser.add_argument
    add("--vectors", type=Path, required=True, help="a GGUF with a tensor of each type")
    add("--ggml", type=Path, help="folder of ggml's libraries and llama-server, to time that too")
    add("--out", type=Path, default=Path("results"), help="folder for the JSON; default: results")
    add("--parts", nargs="+", choices=PARTS, help="default: all")
    add("--prompt", type=int, default=Work.prompt_tokens, help="its tokens; default: %(default)s")
    add("--reply", type=int, default=Work.reply_tokens, help="its tokens; default: %(default)s")
    add("--rounds", type=int, default=Work.rounds, help="requests for each client; default: %(default)s")
    add("--clients", nargs="+", type=int, help="default: %(default)s")
    add("--endurance", action="store_true", help="in place of the parts, look for errors and leaks under a long load")
    add("--endurance-requests", type=int, help="default: %(default)s")
    add("--flags", type=shlex.split, help="for qdequant serve, as in --flags='--k-bits 16'")
    add("--peer-flags", type=shlex.split, help="for llama-server, in place of a search for its best settings")
    parser.set_defaults(**Plan._field_defaults)
    return parser


if __name__ == "__main__":
    main()
