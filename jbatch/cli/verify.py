"""`jbatch verify`: checks saved stores for corruption."""

from jbatch._src.core.locations import Location, parse_location
from jbatch._src.graphs.store import GraphStore
from jbatch._src.sequences.store import SequenceStore
from jbatch._src.store.manifest import has_parts, list_parts, read_manifest


def _verify_store(location: Location) -> int:
    """Verifies the graph or sequence store at `location`, and returns its example count."""
    axis_names = read_manifest(location).get("axes")
    has_graphs = isinstance(axis_names, list) and "n_graph" in axis_names
    store = (GraphStore if has_graphs else SequenceStore).open(str(location))
    store.verify()
    return len(store)


def run_command(stores: list[str]) -> None:
    """Prints one line for each store, and raises `ValueError` at the end if any failed.

    Args:
        stores: The paths or URLs of stores, or of directories of stores.
    """
    locations: list[Location] = []
    for location in map(parse_location, stores):
        locations += list_parts(location) if has_parts(location) else [location]
    errors = []
    for location in locations:
        try:
            print(f"{location}: OK, {_verify_store(location)} examples")
        except (ValueError, OSError) as error:
            print(f"{location}: FAILED")
            errors.append(str(error))
    if errors:
        raise ValueError("\n".join(errors))
