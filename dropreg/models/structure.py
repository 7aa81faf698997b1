"""What kind of function of its masks a network is. Each formula needs a certain kind."""

from typing import NamedTuple

import jax.numpy as jnp

from dropreg.models.graph import DROP, Graph, Node

# Each entry of the result is one entry of an operand.
MOVES = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "concatenate", "stack", "unstack"),
    *("slice", "index", "split", "pad", "rev", "copy", "convert_element_type"),
    *("name", "sharding_constraint"),
}
SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "reduce_window_sum", "cumsum"}
KERNELS = {"dot_general", "conv_general_dilated"}
_KINKS = {
    *("relu", "max", "min", "abs", "clamp", "select_n", "lt", "le", "gt", "ge"),
    *("reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"),
}


def scales(graph: Graph, node: Node) -> bool:
    """Whether the node multiplies one noisy operand by something that masks do not move."""
    noisy = [value in graph.sources for value in node.inputs]
    if node.kind == "div":
        return noisy == [True, False]
    return node.kind in ("mul", *KERNELS) and sum(noisy) == 1


def is_linear(graph: Graph, node: Node) -> bool:
    """Whether the node is affine in each site's mask, if its operands are."""
    if node.kind == DROP:
        units, multiplier = node.inputs
        return graph.sources[multiplier].isdisjoint(graph.sources.get(units, ()))
    if node.kind == "convert_element_type":
        return bool(jnp.issubdtype(graph.types[node.outputs[0]].dtype, jnp.floating))
    return node.kind in MOVES | SUMS or scales(graph, node)


def is_piecewise_linear(graph: Graph) -> bool:
    """Then the output has no second derivative in any one mask, and Gauss–Newton is exact."""
    return all(is_linear(graph, node) or node.kind in _KINKS for node in graph.noisy_nodes)


def false_derivative(graph: Graph) -> Node | None:
    """A node after a site whose derivative in forward mode is missing, or is not the true one."""
    maxima: set[int] = set()  # softmax stops their gradient, and does not depend on them
    for node in graph.noisy_nodes:
        if node.kind == "reduce_max" or maxima.issuperset(graph.sources.keys() & node.inputs):
            maxima.update(node.outputs)
        elif node.kind in ("stop_gradient", "custom_vjp_call"):
            return node
    return None


def drops(graph: Graph) -> list[Node]:
    return [node for node in graph.noisy_nodes if node.kind == DROP]


def site_of(graph: Graph, drop: Node) -> int:
    (index,) = graph.sources[drop.inputs[1]]
    return index


def tied_sites(graph: Graph) -> list[str]:
    """The sites at which one entry of a mask does not act on exactly one unit."""
    sizes: dict[int, list[int]] = {}
    for node in drops(graph):
        sizes.setdefault(site_of(graph, node), []).append(graph.size(node.outputs[0]))
    return [site.name for index, site in enumerate(graph.sites) if sizes[index] != [site.size]]


def is_deep_linear(graph: Graph) -> bool:
    """Whether all after the first site is linear, alike for every example, with untied masks."""

    def fixed(node: Node) -> bool:
        factors = [value for value in node.inputs if value not in graph.sources]
        return not scales(graph, node) or graph.varying.isdisjoint(factors)

    linear = all(is_linear(graph, node) and fixed(node) for node in graph.noisy_nodes)
    return linear and not tied_sites(graph)


class Reader(NamedTuple):
    """A dense or convolutional layer that reads a site's units. The last three are values."""

    site: int
    drop: Node
    operand: int
    kernel: int
    result: int


def readers(graph: Graph) -> list[Reader]:
    """The layers that dropped units reach by being rearranged or rescaled, and no more."""
    found = []
    for drop in drops(graph):
        reached = set(drop.outputs)
        for node in graph.noisy_nodes:
            if reached.isdisjoint(node.inputs):
                continue
            others = [value for value in node.inputs if value not in reached]
            weighted = scales(graph, node) and graph.varying.isdisjoint(others)
            if weighted and node.kind in KERNELS:
                (operand,) = reached.intersection(node.inputs)
                site = site_of(graph, drop)
                found.append(Reader(site, drop, operand, others[0], node.outputs[0]))
            elif weighted or node.kind in MOVES:
                reached.update(node.outputs)
    return found


def tabulable(graph: Graph, most_units: int) -> dict[int, int]:
    """Layers' results that are linear in one small mask, as under dropout of whole channels.

    A table of their response to each entry is cheaper than the layer. Gives each one's site.
    """
    found = {}
    for reader in readers(graph):
        site, result = graph.sites[reader.site], reader.result
        fan_in = graph.size(reader.kernel) // (graph.types[result].shape or (1,))[-1]
        steps = [
            node for node in graph.between(site.value, result) if node.outputs[0] in graph.sources
        ]
        linear = graph.sources[result] == {reader.site} and all(is_linear(graph, n) for n in steps)
        if linear and site.size <= min(most_units, fan_in // 2):
            found[result] = reader.site
    return found


def gives_probabilities(graph: Graph) -> bool:
    """Whether the network ends in a sigmoid or a softmax."""
    makers = {value: node for node in graph.nodes for value in node.outputs}

    def maker(value: int) -> Node | None:
        node = makers.get(value)
        return maker(node.inputs[0]) if node and node.kind in MOVES else node

    last = maker(graph.output)
    if last and last.kind == "div":
        return getattr(maker(last.inputs[0]), "kind", None) == "exp"
    # Some versions of JAX wrap softmax in a custom derivative.
    return last is not None and (
        last.kind == "logistic" or last.steps >= {"exp", "reduce_sum", "div"}
    )


def is_one_layer(graph: Graph) -> bool:
    """Whether a deep linear network does no more after dropout than one kernel and a bias."""
    steps = [node for node in graph.noisy_nodes if node.kind not in MOVES | {DROP}]
    layers = [node.kind for node in steps if node.kind != "add" or _all_noisy(graph, node)]
    entries = graph.sites[0].size * graph.size(graph.output)
    kernels = [graph.size(reader.kernel) for reader in readers(graph)]
    return layers == ["dot_general"] and kernels == [entries]


def _all_noisy(graph: Graph, node: Node) -> bool:
    return all(value in graph.sources for value in node.inputs)


def is_quantity(graph: Graph, value: int) -> bool:
    """Whether an integer value is only ever made a float, and not used as an index or a code."""
    reached = {value}
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            floating = jnp.issubdtype(graph.types[node.outputs[0]].dtype, jnp.floating)
            if node.kind not in (MOVES | KERNELS if floating else MOVES):
                return False
            reached.update(() if floating else node.outputs)
    return True
