"""What kind of function of its masks a network is. Each formula needs a certain kind."""

import jax.numpy as jnp

from dropreg.models.graph import CARRY, DROP, Graph, Node

# Each entry of the result is one entry of an operand.
MOVES = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "concatenate", "stack", "unstack"),
    *("slice", "index", "split", "pad", "rev", "copy", "convert_element_type"),
    *("name", "sharding_constraint", CARRY),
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


def is_affine(graph: Graph, node: Node) -> bool:
    """Whether the node is affine in each site's mask, if its operands are."""
    if node.kind == DROP:
        units, multiplier = node.inputs
        return graph.sources[multiplier].isdisjoint(graph.sources.get(units, ()))
    if node.kind == "convert_element_type":
        return bool(jnp.issubdtype(graph.types[node.outputs[0]].dtype, jnp.floating))
    return node.kind in MOVES | SUMS or scales(graph, node)


def is_piecewise_linear(graph: Graph) -> bool:
    """Then the output has no second derivative in any one mask, and Gauss–Newton is exact."""
    tied = tied_sites(graph)

    def straight(node: Node) -> bool:
        # In a loop, a site's entries follow one another, but none is met twice.
        untied = node.kind == DROP and graph.sites[site_of(graph, node)].name not in tied
        return untied or is_affine(graph, node) or node.kind in _KINKS

    return all(map(straight, graph.noisy_nodes))


def false_derivative(graph: Graph) -> Node | None:
    """A node after a site whose derivative in forward mode is missing, or is not the true one."""
    maxima: set[int] = set()  # softmax stops their gradient, and does not depend on them
    for node in graph.noisy_nodes:
        if node.kind == "reduce_max" or maxima.issuperset(graph.sources.keys() & node.inputs):
            maxima.update(node.outputs)
        elif node.kind in ("stop_gradient", "custom_vjp_call"):
            sites = (graph.sites[index] for index in graph.sources[node.outputs[0]])
            if any(site.kind != "switch" for site in sites):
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
    return [site.name for at, site in enumerate(graph.sites) if sizes.get(at) != [site.size]]


def connecting(graph: Graph) -> Node | None:
    """Under DropConnect, the one product of the dropped weights with one vector of inputs."""
    if not drops(graph) or (weights := drops(graph)[0].inputs[0]) in graph.varying:
        return None
    product = next((node for node in graph.noisy_nodes if node.kind not in MOVES | {DROP}), None)
    if product is None or product.kind != "dot_general" or not scales(graph, product):
        return None
    dropped, inputs = sorted(product.inputs, key=lambda value: value not in graph.sources)
    path = graph.between(drops(graph)[0].outputs[0], dropped)
    alone = all(len(graph.users[node.inputs[0]]) == 1 for node in path)
    alone &= len(graph.users[dropped]) == 1 and graph.size(dropped) == graph.size(weights)
    return product if alone and graph.size(inputs) == product.fan_in else None


def is_deep_linear(graph: Graph, exempt: Node | None = None) -> bool:
    """Whether all after the first site is linear, alike for every example, with untied masks."""

    def fixed(node: Node) -> bool:
        factors = [value for value in node.inputs if value not in graph.sources]
        return node is exempt or not scales(graph, node) or graph.varying.isdisjoint(factors)

    linear = all(is_affine(graph, node) and fixed(node) for node in graph.noisy_nodes)
    return linear and not tied_sites(graph) and not graph.has_gains


def gives_probabilities(graph: Graph) -> bool:
    """Whether the network ends in a sigmoid or a softmax."""

    def maker(value: int) -> Node | None:
        node = graph.makers.get(value)
        return maker(node.inputs[0]) if node and node.kind in MOVES else node

    last = maker(graph.output)
    if last and last.kind == "div":
        return getattr(maker(last.inputs[0]), "kind", None) == "exp"
    # Some versions of JAX wrap softmax in a custom derivative.
    return last is not None and (
        last.kind == "logistic" or last.steps >= {"exp", "reduce_sum", "div"}
    )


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
