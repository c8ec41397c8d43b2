"""The inner tensors of a prototype model's graph, and running the graph in two parts.

They are found from how the graph is wired, so this also works for a bundle of an earlier release.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime as ort
from onnx.helper import make_empty_tensor_value_info, make_node, make_tensor_value_info

from conceptserve.bundle.manifest import MODEL_FILE, NOVELTY, PATCH_SIMILARITIES
from conceptserve.bundle.reading import Bundle
from conceptserve.errors import InvalidInputError
from conceptserve.runtime.cores import usable_cores
from conceptserve.runtime.sessions import Outputs, session_options

PROTOTYPES = "prototype_columns"  # depth × columns; edits may have given them other ids


class PatchGraph:
    """image → `features` → `embedded`, times PROTOTYPES → `first_maps` → later edits → outputs."""

    def __init__(self, bundle: Bundle) -> None:
        self.model, self._spec = onnx.load(bundle.path / MODEL_FILE), bundle.manifest.input
        self._blank = {self._spec.tensor_name: np.zeros((1, *self._spec.shape), self._spec.dtype)}
        nodes = list(self.model.graph.node)
        varying = _computed_from(nodes, self._spec.tensor_name)
        path = [node for node in _needed(nodes, [self.first_maps]) if node.output[0] in varying]
        # The backbone ends where the unfamiliar-input score parts from the prototypes.
        shared = {name for node in _needed(nodes, [NOVELTY]) for name in node.output}
        ends = [name for name in _narrows(path, varying) if name in shared]
        products = [n for n in path if n.op_type == "MatMul" and n.input[1] not in varying]
        if not (ends and products):
            raise _unknown_graph(bundle)
        self.features, product = ends[-1], products[-1]
        self.embedded = product.input[0]
        maker = next(node for node in path if self.embedded in node.output)
        if maker.op_type == "Mul" and len(inputs := varying.intersection(maker.input)) == 1:
            (self.embedded,) = inputs  # a squared distance takes twice the product

        later = path[path.index(product) :]
        constants = {n for node in later for n in node.input if n and n not in varying}
        wanted = [self.features, self.embedded, *constants]
        values = self._part(self._blank, wanted).run(self._blank)
        self._blank[self.features] = values[self.features]
        self.prototypes: np.ndarray = values[product.input[1]]
        if (values[self.features].ndim, values[self.embedded].ndim) != (3, 3):
            raise _unknown_graph(bundle)
        self._gather_prototypes(product, later, {name: values[name] for name in constants})

    @property
    def first_maps(self) -> str:
        """The maps of all the columns. An edit puts a prefix on the name of what it replaces."""
        names = (name for node in self.model.graph.node for name in node.output)
        return next(name for name in names if name.endswith(PATCH_SIMILARITIES))

    def backbone(self) -> "Backbone":
        name, shape = self._spec.tensor_name, self._blank[self.features].shape[1:]
        return Backbone(self._part({name: self._blank[name]}, [self.features]), name, shape)

    def rest(self, outputs: Sequence[str]) -> "Rest":
        """The graph as it is now, from the backbone's features on."""
        part = self._part(self._blank | {PROTOTYPES: self.prototypes}, outputs)
        return Rest(part, self.features, self._spec.tensor_name, self._spec.shape, self.prototypes)

    def reader(self, tensor: str) -> Callable[[np.ndarray], np.ndarray]:
        """From one picture's features to its value of the tensor."""
        if tensor == self.features:
            return np.asarray
        rest = self.rest([tensor])
        return lambda features: rest.run(features[None])[tensor][0]

    def columns(self) -> np.ndarray:
        """Each concept's column of PROTOTYPES, or a negative number if it has none."""
        first = self._part(self._blank, [self.first_maps]).run(self._blank)[self.first_maps]
        if self.first_maps == PATCH_SIMILARITIES:
            return np.arange(first.shape[1])
        numbers = np.arange(1, first.shape[1] + 1, dtype=np.float32)[:, None, None]
        inputs = self._blank | {self.first_maps: np.zeros_like(first) + numbers}
        maps = self._part(inputs, [PATCH_SIMILARITIES]).run(inputs)[PATCH_SIMILARITIES]
        columns: np.ndarray = maps[0].max((1, 2)).round().astype(int) - 1
        return columns

    def set_prototypes(self, prototypes: np.ndarray) -> None:
        self.prototypes, stored = prototypes, self.model.graph.initializer
        tensor = next((one for one in stored if one.name == PROTOTYPES), None) or stored.add()
        tensor.CopyFrom(onnx.numpy_helper.from_array(prototypes, PROTOTYPES))

    def add_prototypes(self, added: np.ndarray, like: Sequence[int]) -> None:
        """Only `first_maps` shows them. Each takes any threshold from the one that it is `like`."""
        count, maps, graph = self.prototypes.shape[1], self.first_maps, self.model.graph
        columns, wide = np.array([*range(count), *like]), f"of_{count + len(like)}"
        varying = _computed_from(graph.node, PROTOTYPES)
        path = [node for node in _needed(graph.node, [maps]) if node.output[0] in varying]
        path = path[[node.op_type for node in path].index("MatMul") :]
        names = {name for node in path for name in (*node.input, *node.output)} - {"", PROTOTYPES}
        values, axis = self._part(self._blank, sorted(names)).run(self._blank), 2

        def replace(node: onnx.NodeProto, place: int, value: np.ndarray) -> None:
            node.input[place] = name = f"{node.output[0]}_{place}_{wide}"
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))

        for node in path[1:]:
            shape = values[node.output[0]].shape
            if node.op_type == "Transpose":
                axis = list(node.attribute[0].ints).index(axis)
            elif node.op_type == "Reshape":  # between a list of cells and their grid
                axis = 1 if axis == 1 else len(shape) - 1
                replace(node, 1, np.array([-1, *shape[1:axis], len(columns), *shape[axis + 1 :]]))
                continue
            own = axis - len(shape)  # as it is broadcast
            for place, name in enumerate(node.input):
                value = values[name] if name and name not in varying else np.empty(())
                if value.ndim >= -own and value.shape[own] == count > 1:
                    replace(node, place, value.take(columns, own))
        for stale in [one for one in graph.value_info if one.name in varying]:
            graph.value_info.remove(stale)
        self.set_prototypes(np.hstack([self.prototypes, added]))
        path[-1].output[0] = f"{wide}_{PATCH_SIMILARITIES}"
        kept = make_node("Constant", [], [f"kept_{wide}"], value_ints=range(count))
        narrowed = make_node("Gather", [path[-1].output[0], kept.output[0]], [maps], axis=1)
        nodes = list(graph.node)
        place = nodes.index(path[-1]) + 1
        self._set_nodes([*nodes[:place], kept, narrowed, *nodes[place:]])

    def latest(self, suffix: str) -> str:
        """The last tensor with a name that ends so, or else the backbone's features."""
        names = [name for node in self.model.graph.node for name in node.output]
        return next((name for name in reversed(names) if name.endswith(suffix)), self.features)

    def insert(self, tensor: str, steps: Sequence[onnx.NodeProto]) -> None:
        """The prototypes read the last step's result in place of `tensor`. Novelty doesn't."""
        nodes, result = list(self.model.graph.node), steps[-1].output[0]
        after = _computed_from(nodes, tensor) - {tensor}
        copies = [onnx.NodeProto() for _ in _needed(nodes, [NOVELTY])]
        for copy, node in zip(copies, _needed(nodes, [NOVELTY]), strict=True):
            copy.CopyFrom(node)
        copies = [copy for copy in copies if copy.output[0] in after]
        for copy in copies:
            copy.name = ""
            _rename(copy, {name: f"{name}_for_novelty" for name in after - {NOVELTY}})
        nodes = [node for node in nodes if not (copies and NOVELTY in node.output)]
        place = next(i for i, node in enumerate(nodes) if tensor in node.output) + 1
        for node in nodes[place:]:
            _rename(node, {tensor: result})
        self._set_nodes([*nodes[:place], *steps, *nodes[place:], *copies])

    def _gather_prototypes(
        self, product: onnx.NodeProto, later: Sequence[onnx.NodeProto], constants: Outputs
    ) -> None:
        """Makes PROTOTYPES the only tensor that holds anything about them."""
        product.input[1], lengths = PROTOTYPES, np.square(self.prototypes).sum(0)
        self.set_prototypes(self.prototypes)
        nodes = list(self.model.graph.node)
        for name, value in constants.items():
            if value.shape == lengths.shape and np.allclose(value, lengths):
                if name != (own := f"{PROTOTYPES}_squared"):
                    axis = make_node("Constant", [], [f"{own}_axis"], value_ints=[0])
                    inputs = [PROTOTYPES, axis.output[0]]
                    nodes[:0] = [axis, make_node("ReduceSumSquare", inputs, [own], keepdims=0)]
                for node in later:
                    _rename(node, {name: own})
        self._set_nodes(nodes)

    def _set_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        graph = onnx.GraphProto(node=nodes)
        del self.model.graph.node[:]
        self.model.graph.node.extend(graph.node)

    def _part(self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> "Part":
        """`inputs` are examples, which give the types."""
        nodes = _needed(self.model.graph.node, outputs, inputs)
        used = {name for node in nodes for name in node.input}.union(outputs)
        types = {name: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in inputs.items()}
        graph = onnx.helper.make_graph(
            nodes,
            "part",
            [make_tensor_value_info(n, types[n], [None] * x.ndim) for n, x in inputs.items()],
            list(map(make_empty_tensor_value_info, outputs)),
            [one for one in self.model.graph.initializer if one.name in used - inputs.keys()],
        )
        versions = {"ir_version": self.model.ir_version, "opset_imports": self.model.opset_import}
        return Part(onnx.helper.make_model(graph, **versions), outputs)


class Part:
    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str]) -> None:
        self._outputs, options = list(outputs), session_options(usable_cores())
        self._session = ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def run(self, inputs: Mapping[str, np.ndarray]) -> Outputs:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))


class Backbone:
    def __init__(self, part: Part, image: str, shape: tuple[int, ...]) -> None:
        self._part, self._image, self.shape = part, image, shape  # tokens × width

    def run(self, images: np.ndarray) -> np.ndarray:
        (features,) = self._part.run({self._image: images}).values()
        return features


class Rest:
    def __init__(
        self, part: Part, features: str, image: str, shape: tuple[int, ...], prototypes: np.ndarray
    ) -> None:
        self._part, self._names, self._shape = part, (features, image, PROTOTYPES), shape
        self._prototypes = prototypes

    def run(self, features: np.ndarray, prototypes: np.ndarray | None = None) -> Outputs:
        images = np.zeros((len(features), *self._shape), np.uint8)  # only their number is read
        values = features, images, self._prototypes if prototypes is None else prototypes
        return self._part.run(dict(zip(self._names, values, strict=True)))


def _needed(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[str], given: Iterable[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that compute the `outputs` from what is `given`, in order."""
    known = set(given)
    wanted, needed = set(outputs) - known, []
    for node in reversed(list(nodes)):
        if wanted.intersection(node.output):
            needed.append(node)
            wanted.update(set(node.input) - known)
    return needed[::-1]


def _computed_from(nodes: Iterable[onnx.NodeProto], tensor: str) -> set[str]:
    """The tensors that depend on this one's values, and not only on its shape."""
    found = {tensor}
    for node in nodes:
        if node.op_type != "Shape" and found.intersection(node.input):
            found.update(node.output)
    return found


def _narrows(path: Sequence[onnx.NodeProto], varying: set[str]) -> list[str]:
    """The tensors through which everything passes on its way to the path's end, in order."""
    live, found = set(path[-1].output), list[str]()
    for node in reversed(path):
        if len(live) == 1:
            found.extend(live)
        live = live.difference(node.output) | varying.intersection(node.input)
    return found[::-1]


def _rename(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for own in (node.input, node.output):
        own[:] = [names.get(name, name) for name in own]


def _unknown_graph(bundle: Bundle) -> InvalidInputError:
    return InvalidInputError(
        f"can't find the patch features and prototypes in the graph of {bundle.name!r}, a "
        f"{bundle.manifest.family}; expected a graph like a protopnet's"
    )
