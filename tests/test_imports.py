from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. A CycleError names the circle."""
    graph = grimp.build_graph("bigfkc", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # The methods of a `Result` are shortcuts to deliveries, which build on it.
    imports["bigfkc.jobs.result"] -= graph.find_children("bigfkc.delivery")
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
