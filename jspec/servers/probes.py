"""A server does not say which weights, head or tree it has. Its greedy replies, and their rounds, show them."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple

from jspec.common.errors import require
from jspec.core.settings import Settings
from jspec.data.turn import Reply, Turn
from jspec.servers.acceptance import REQUEST_FIELDS, rounds_in
from jspec.servers.server import Server
from jspec.storage.identity import digest

PROBES = 8
_FEWEST_TOKENS, _MOST_TOKENS = 4, 64

Mark = dict[str, str] | None  # The hashes of a reply's tokens and of its rounds. None if the server refused it.


def probe(server: Server, prompts: Iterable[list[int]], count: int, max_new_tokens: int) -> list[Reply]:
    """Replies to the `count` shortest prompts. They go one at a time, since a batch changes a server's rounding."""
    settings = Settings(max_new_tokens=min(max(max_new_tokens, _FEWEST_TOKENS), _MOST_TOKENS))
    shortest = sorted(dict.fromkeys(map(tuple, prompts)), key=len)[:count]
    replies = [server.reply(Turn("probe", 0, list(ids), settings), REQUEST_FIELDS[server.kind]) for ids in shortest]
    require(not replies[0].failure, f"The server refuses even the shortest prompt: {replies[0].failure}")
    return replies


def mark_of(server: Server, reply: Reply) -> Mark:
    rounds = [astuple(part) for part in rounds_in(server, reply)]
    return None if reply.failure else {"tokens": digest(reply.ids), "rounds": digest(rounds)}


def change_between(earlier: Sequence[Mark], now: Sequence[Mark]) -> str | None:
    """What has changed, if anything. In 16 bits, rounding alone can change a few replies."""
    pairs = [(before, after) for before, after in zip(earlier, now, strict=False) if before and after]
    alike = [(before, after) for before, after in pairs if before["tokens"] == after["tokens"]]
    if (changed := len(pairs) - len(alike)) > len(pairs) // 2:
        return f"another model or precision: {changed} of {len(pairs)} greedy replies have other tokens"
    if (changed := sum(before != after for before, after in alike)) > len(alike) // 4:
        return f"another head, tree or way to count: {changed} of {len(alike)} greedy replies have other rounds"
    return None
