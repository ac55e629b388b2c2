"""From what each kind of server reports of a reply to its rounds, as jspec counts them.

A round is a pass of the target after prefill, whether or not it had a draft. Servers count accepted drafts before an
end token or the limit cuts the last round short, and most do not count a pass that had no draft.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jspec.common.errors import JspecError, require
from jspec.data.turn import Reply
from jspec.servers.server import Server

Response = Mapping[str, Any]


@dataclass(frozen=True)
class Rounds:
    count: int
    lengths: list[int] | None = None  # The tokens that each emitted, if the server tells.
    tree: dict[str, int] = field(default_factory=dict)  # What is known of its depth, width and nodes.
    method: str | None = None  # Its own name for its drafter.


def _of_vllm(response: Response, emitted: int) -> Rounds:
    counts = (response.get("metrics") or {}).get("speculative_decoding") or {}
    require(
        counts,
        "This vLLM server reports no acceptance. Start it with --per-request-spec-decode-metrics detailed, beside its "
        "--speculative-config.",
    )
    steps, depth = counts["num_spec_steps"], counts.get("num_spec_tokens")
    # Tokens that the counted steps could not have emitted came one by one, from passes with no draft.
    cut = steps + counts["num_accepted_draft_tokens"] - emitted
    lengths = [accepted + 1 for accepted in counts.get("per_step_accepted") or ()]
    is_each_known = lengths and 0 <= cut < lengths[-1]
    lengths = [*lengths[:-1], lengths[-1] - cut] if is_each_known else []
    return Rounds(steps + max(0, -cut), lengths or None, {"depth": depth} if depth else {})


def _of_sglang(response: Response, emitted: int) -> Rounds:
    counts = (response.get("sglext") or {}).get("spec_tokens_details") or {}
    steps = counts.get("spec_verify_ct", 0)
    require(
        steps or not emitted,
        "This SGLang server reports no acceptance. Start it with --speculative-algorithm, in a version that takes "
        "return_spec_tokens_details.",
    )
    if not steps:
        return Rounds(0)
    cut = steps + counts["spec_num_correct_drafts"] - emitted
    return Rounds(steps + max(0, -cut), tree={"nodes": 1 + counts["spec_num_proposed_drafts"] // steps})


def _of_llama_server(response: Response, emitted: int) -> Rounds:
    named, timings = response["generation_settings"].get("speculative.types", "none"), response["timings"]
    types = [name for name in named.split(",") if name != "none"]
    require(
        types or "draft_n" in timings,
        "This llama-server drafts nothing, so it reports no acceptance. Start it with --spec-type, such as "
        "--spec-type draft-eagle3, and the head as --model-draft.",
    )
    # Its cache holds all accepted drafts. The reply's last token is not in it, unless that was an accepted draft.
    drafts_past_the_end = response["tokens_cached"] - response["tokens_evaluated"] - emitted
    accepted = timings.get("draft_n_accepted", 0) - max(0, drafts_past_the_end)
    return Rounds(emitted - accepted, tree={"width": 1}, method="+".join(types) or None)  # It drafts only chains.


_READERS = {"vllm": _of_vllm, "openvino": _of_vllm, "sglang": _of_sglang, "llama.cpp": _of_llama_server}
# What to add to a request. A prompt that llama-server takes from its cache could make the rounds depend on the order.
REQUEST_FIELDS: dict[str, dict[str, Any]] = {
    "vllm": {},
    "openvino": {},
    "sglang": {"return_spec_tokens_details": True},
    "llama.cpp": {"cache_prompt": False},
}


def rounds_in(server: Server, reply: Reply) -> list[Rounds]:
    """Those of each response. A reply has several if the server stopped early."""
    return [rounds_of(server.kind, response, len(server.read(response)[0])) for response in reply.responses]


def rounds_of(kind: str, response: Response, tokens: int) -> Rounds:
    """The rounds of a reply of this many `tokens`, its end token included."""
    emitted = tokens - 1  # The first token comes from prefill.
    try:
        rounds = _READERS[kind](response, emitted)
    except (KeyError, TypeError, AttributeError) as error:
        raise JspecError(
            f"This version of {kind} reports acceptance in a form that jspec cannot read: {error!r}."
        ) from None
    require(
        min(1, emitted) <= rounds.count <= emitted,
        f"The server's counts do not add up: they give {rounds.count} rounds for a reply of {tokens} tokens.",
    )
    return rounds if emitted else replace(rounds, lengths=[])
