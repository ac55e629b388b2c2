"""A model on disk: its config, tokenizer and hash, and the few tensors outside its layers."""

import copy
import functools
import hashlib
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jspec.common.console import say
from jspec.common.errors import JspecError, require
from jspec.common.half_width import AsStored, HalfWidth, copy_of
from jspec.common.pytrees import Notes
from jspec.models.family_table import FAMILIES, family_of
from jspec.models.foreign import ENDINGS, Foreign
from jspec.models.layers import Wide
from jspec.models.model import Model
from jspec.models.origin import Origin
from jspec.models.outline import Outline
from jspec.models.quantisation import quantisation_of
from jspec.models.reading import is_in_a_layer, read_into, stored_tensors, variables_of, warn_of_widening
from jspec.models.weights import check_shapes, dtype_of, named_variables, stored_shapes, weight_files
from jspec.storage.fingerprints import checksum
from jspec.storage.identity import digest, disk_cached

T = TypeVar("T")


@jax.tree_util.register_pytree_node_class
class Checkpoint(Outline):
    """A model whose layers stay on the disk, from `load_target(..., layers=False)`.

    It has the sizes, tokenizer, identity, embedding, final norm and output layer of its `Model`, so heads can be
    built, exported and replayed with it. `len(layers)` reads nothing, and taking one of them loads the model.

    Args:
        config: Its Hugging Face config, with every default filled in.
        origin: Its name, tokenizer and folder.
        dtype: That of its weights, once they are read.
        mesh: The devices to split it over.
    """

    def __init__(self, config: Mapping[str, Any], origin: Origin, dtype: str, mesh: Mesh | None = None):
        self.origin, self.mesh = origin, mesh
        shapes, self._obstacle = _shapes_and_obstacle(config, dtype, origin)
        self.shapes = shapes  # The model, with a shape in place of each array.
        shapes.origin, shapes.mesh = origin, mesh
        self.vocab_size, self.hidden_size = shapes.vocab_size, shapes.hidden_size
        self.max_positions, self.layer_config = shapes.max_positions, shapes.layer_config
        self.mtp, self.next_plan, self.logit_cap = shapes.mtp, shapes.next_plan, shapes.logit_cap
        self._model: Model | None = None
        self._to_compare: list[tuple[Mapping[str, Any], str]] = []

    def __repr__(self) -> str:
        return f"Checkpoint({self.shapes!r})"

    def load(self) -> Model:
        """Its `Model`. The layers are read once, and the two then share their weights."""
        if self._obstacle:
            raise JspecError(self._obstacle)
        if self._model is None:
            warn_of_widening(self.shapes)
            with jax.core.eval_context():  # A user's head may ask for a layer while it is being traced.
                model = copy_of(self.shapes)
                read_into(model, is_in_a_layer)
                self.ends.layers = model.layers
            self._model = self.ends
            for recorded, what in self._to_compare:
                self._warn_of_other_weights(recorded, what)
        return self._model

    def layers_at(self, indices: Sequence[int]) -> list[Any]:
        if self._model is not None or self._obstacle:
            return super().layers_at(indices)
        with jax.core.eval_context():
            model = copy_of(self.shapes)
            read_into(model, lambda name: name.startswith(tuple(f"layers.{index}." for index in indices)))
        return model.layers_at(indices)

    def run_elsewhere(self) -> "Checkpoint":
        """One on the Hub is then known by its commit, since hashing its layers would download them."""
        if self._obstacle or self._model is not None or not self.origin.revision:
            return self
        other = copy.copy(self)
        other._obstacle = f"This needs the layers of {self.origin.name}, which do not run here with hidden_states."
        return other

    @functools.cached_property
    def ends(self) -> Model:
        """What comes before and after the layers: a model of its family with none. It is read when first used."""
        with jax.core.eval_context():
            ends = copy_of(self.shapes)
            ends.layers = nnx.List()
            read_into(ends, lambda name: not is_in_a_layer(name))
        return ends

    embed_tokens: Any = property(lambda self: self.ends.embed_tokens)
    norm: Any = property(lambda self: self.ends.norm)
    lm_head: Any = property(lambda self: self.ends.lm_head)
    layers: Any = property(lambda self: _Layers(self))

    @property
    def dtype(self) -> Any:
        return self.shapes.dtype

    def embed(self, tokens: Any, positions: Any) -> Float[Array, "B T H"]:
        return self.ends.embed(tokens, positions)

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]:
        return self.ends.logits(hidden)

    def mesh_axes(self, name: str) -> tuple[str | None, ...]:
        return self.shapes.mesh_axes(name)

    def init_cache(self, *_: Any) -> Any:
        raise JspecError(f"{self.origin.name} was loaded without its layers, so it cannot be run. Use its `load()`.")

    def architecture(self) -> dict[str, Any]:
        return (self._model or self.shapes).architecture()

    def weights_digest(self) -> str:
        """That of its `Model`. Tensors that are in memory count as they are there, in case they were changed."""
        if self._model is not None:
            return self._model.weights_digest()
        if self._obstacle:
            return digest([self.ends.weights_digest(), files_digest(self.origin)])
        layers, stored = variables_of(self.shapes, is_in_a_layer), layer_checksums(self.shapes)
        check_shapes(layers, {name: tuple(shape) for name, (shape, _) in stored.items()}, self.origin.name)
        ends = named_variables(self.ends)
        stored |= {name: (variable.shape, int(checksum(variable[...]))) for name, variable in ends.items()}
        return digest([stored[name] for name in stored_shapes(layers | ends)])

    def _warn_of_other_weights(self, recorded: Mapping[str, Any], what: str) -> None:
        if self._model is None:  # A warning is not worth reading the layers, so it waits until they are read.
            self._to_compare.append((recorded, what))
        else:
            super()._warn_of_other_weights(recorded, what)

    def tree_flatten(self) -> tuple[tuple[Model], Notes]:
        return (self.ends,), Notes(vars(self), ends=None, _model=None)

    @classmethod
    def tree_unflatten(cls, attributes: Notes, children: tuple[Model]) -> "Checkpoint":
        checkpoint, (ends,) = object.__new__(cls), children
        vars(checkpoint).update(attributes, ends=ends, _model=ends if len(ends.layers) else None)
        return checkpoint


class _Layers(Sequence[Any]):
    def __init__(self, checkpoint: Checkpoint):
        self._checkpoint = checkpoint

    def __len__(self) -> int:
        return len(self._checkpoint.shapes.layers)

    def __getitem__(self, index: Any) -> Any:
        return self._checkpoint.load().layers[index]


def loaded(tree: T) -> T:
    """A target, a decoder or any other pytree, with each `Checkpoint` in it replaced by its `Model`."""
    if isinstance(tree, Outline):
        return cast(T, tree.load() if isinstance(tree, Checkpoint) else tree)
    nodes, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Outline | AsStored | HalfWidth))
    parts = [node.tree if isinstance(node, AsStored) else node for node in nodes]
    new = [
        loaded(part) if isinstance(node, Outline | AsStored) else part for node, part in zip(nodes, parts, strict=True)
    ]
    return tree if all(map(operator.is_, new, parts)) else jax.tree.unflatten(structure, new)


def _shapes_and_obstacle(config: Mapping[str, Any], dtype: str, origin: Origin) -> tuple[Model, str | None]:
    """The second is why jspec cannot run its layers, if it cannot."""
    family, shapes = config["model_type"], None
    try:
        require(family in FAMILIES, f"{origin.name} has the architecture {family!r}, whose layers jspec does not run.")
        shapes = shapes_of(config, dtype)
        quantisation_of(config, origin.name)
    except JspecError as error:
        if shapes is None and family not in ENDINGS:
            raise
        way_out = "With --hidden-states, `train` and `bench --replay` take its states from vLLM or transformers."
        return shapes or shapes_of(config, dtype, Foreign), f"{error} {way_out}"
    return shapes, None


def shapes_of(config: Mapping[str, Any], dtype: str, family: type[Model] | None = None) -> Model:
    """The model that a complete config describes, with a shape in place of each array, ready to be filled."""
    model = nnx.eval_shape(lambda: (family or family_of(config["model_type"]))(config, _OneKey(0)))
    for variable in named_variables(model).values():
        variable.set_value(jax.ShapeDtypeStruct(variable.shape, dtype_of(variable, dtype)))
    return model


class _OneKey(nnx.Rngs):
    """Only shapes are wanted, and a new key for each weight would take a second."""

    def params(self) -> jax.Array:
        return self.default.key[...]


def layer_checksums(model: Model, known: Any = None) -> dict[str, Any]:
    """The shape and checksum of each tensor of the layers in the model's files, never of those in memory. They are
    computed once, unless they are `known` from another machine that had the same `checksum_inputs`.
    """

    def compute() -> dict[str, Any]:
        say(f"Hashing the weights of {model.origin.name}, which is done once.")
        wide = named_variables(model, Wide)
        return {
            name: (tensor.shape, int(checksum(tensor.read().astype(dtype_of(wide.get(name), model.dtype)))))
            for name, tensor in stored_tensors(model, is_in_a_layer).items()
        }

    return disk_cached("layer-checksums", checksum_inputs(model), lambda: known or compute())


def checksum_inputs(model: Model) -> dict[str, Any]:
    """All that the checksums depend on: which files, and how they are read."""
    architecture, files = model.architecture(), model.origin.revision or _stamps(model.origin.folder)
    return {"files": files, "dtype": model.dtype.name} | {key: architecture[key] for key in ("family", "own_parts")}


def files_digest(origin: Origin) -> str:
    """For layers that jspec does not read: the Hub commit, or else a hash of the bytes of the config and weights."""

    def compute() -> list[str]:
        say(f"Hashing the weights of {origin.name}, which is done once.")
        return [_sha256(path) for path, *_ in stamps]

    return origin.revision or digest(disk_cached("file-hashes", stamps := _stamps(origin.folder), compute))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(folder: Path) -> list[tuple[Path, int, int, int]]:
    paths = [(folder / name).resolve() for name in ("config.json", *weight_files(folder))]
    return [
        (path, (found := path.stat()).st_size, found.st_mtime_ns, found.st_ctime_ns) for path in paths if path.exists()
    ]
