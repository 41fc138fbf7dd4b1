"""The `Store` base class, editing, mapping and the disk format."""
