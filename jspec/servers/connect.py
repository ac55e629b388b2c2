"""Find out which server an endpoint is, and check that it runs the target."""

import contextlib
import re

from jspec.common.console import warn
from jspec.common.errors import require
from jspec.models.origin import Origin
from jspec.servers.client import Client, Endpoint, NotFound
from jspec.servers.llama_cpp import LlamaCpp
from jspec.servers.openai import OpenAI
from jspec.servers.openvino import OpenVINO
from jspec.servers.server import Json, Server
from jspec.servers.sglang import SGLang
from jspec.servers.vllm import VLLM

# By the `owned_by` of their models.
SERVERS = {"vllm": VLLM, "sglang": SGLang, "llamacpp": LlamaCpp, "openvino": OpenVINO}

_PROBED_IDS = 256
_PRECISION = re.compile(r"([-_.:](gguf|awq|gptq|(mx|nv|b)?fp?\d+|int\d|i?q\d\w*|w\da\d+))+$")
_SIZE = re.compile(r"\d[bm](?![a-z])")  # As in Qwen3-8B.
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)")


def connect(
    endpoint: Endpoint, origin: Origin, hidden_size: int | None = None, vocab_size: int | None = None
) -> Server:
    """`origin` and the sizes are the target's. Nothing is generated."""
    client = Client(endpoint)
    card = _model_card(client, origin.bare_name)
    server = SERVERS.get(card.get("owned_by", ""), OpenAI)(client, card, origin, vocab_size)
    require(
        None in (hidden_size, server.hidden_size) or hidden_size == server.hidden_size,
        f"The server's model has a hidden size of {server.hidden_size}, and {origin.name} has {hidden_size}. "
        "Serve the target, or change --target.",
    )
    _check_tokenizer(server)
    if endpoint.model is None:  # Whoever names the model vouches for it.
        _check_name(server)
    return server


def _model_card(client: Client, own_name: str) -> Json:
    wanted = client.endpoint.model
    try:
        cards = client.call("models", None, lambda found: {card["id"]: card for card in found["data"]})
    except NotFound:
        if wanted is None:
            raise
        cards = {}
    name = wanted or (next(iter(cards)) if len(cards) == 1 else own_name)
    found = next((card for card in cards.values() if name in (card["id"], *card.get("aliases", ()))), None)
    # A gateway may serve models that it does not list.
    may_be_unlisted = wanted and not any(card.get("owned_by") in SERVERS for card in cards.values())
    require(
        found or may_be_unlisted,
        f"The server has no model {name}, but {client.quoted(list(cards))}. Choose with --endpoint-model.",
    )
    return found or {"id": name}


def _check_tokenizer(server: Server) -> None:
    """Ids from all over the vocabulary must mean the same letters. Tools differ only in how they restore spaces."""
    tokenizer, text = server.origin.tokenizer, None
    if tokenizer is None:
        return
    size, added = tokenizer.core.get_vocab_size(), tokenizer.core.get_added_tokens_decoder()
    ids = [id for id in range(0, size, -(-size // _PROBED_IDS)) if id not in added]
    ids = [id for id in ids if re.fullmatch(r" ?[A-Za-z0-9]+", tokenizer.decode([id]))]
    with contextlib.suppress(NotFound):  # A proxy may pass on only OpenAI's paths.
        text = server.detokenize(ids) if ids else None
    if text is None:
        warn("This server cannot show its tokenizer. It is taken to be the target's.", once=True)
        return
    require(
        "".join(str(text).split()) == "".join(tokenizer.decode(ids).split()),
        f"The server's tokenizer is not that of {server.origin.name}. Serve the target, or change --target.",
    )


def _check_name(server: Server) -> None:
    """Models of one family share a tokenizer, so only their names tell them apart. An alias or a path may not."""
    origin, source = server.origin, server.model
    with contextlib.suppress(NotFound):
        source = server.source()
    own, served = _plain_name(origin.bare_name), _plain_name(source)
    are_comparable = (_SIZE.search(own) and _SIZE.search(served)) or (origin.revision and _HUB_NAME.fullmatch(source))
    said = f"The server runs {server.client.quoted(source)}, and the target is {origin.name}."
    require(
        own == served or not are_comparable,
        f"{said} If they are the same, say so with --endpoint-model {server.client.quoted(server.model)}.",
    )
    if own not in (served, _plain_name(server.model)):
        warn(f"{said} They are taken to be the same.", once=True)


def _plain_name(name: str) -> str:
    """Without its owner or folder, and without a suffix that names a precision."""
    in_hub_cache = re.search(r"models--[^/]+--([^/]+)/snapshots", name)
    last = in_hub_cache[1] if in_hub_cache else re.split(r"[/\\]", name.rstrip("/"))[-1]
    return re.sub(r"[^a-z0-9.]+", "-", _PRECISION.sub("", last.lower()))
