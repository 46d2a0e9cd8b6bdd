from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Unlike the import contracts, this counts imports under `TYPE_CHECKING` too."""
    graph = grimp.build_graph("npu_serving", cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}

    TopologicalSorter(imports).prepare()  # Its error lists the modules of a circle.
