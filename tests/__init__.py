"""A package, so that no installed folder of the same name can hide these tests."""
