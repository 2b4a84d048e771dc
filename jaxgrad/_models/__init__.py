"""The models that jaxgrad builds, and what the rest of the library may know of any model."""
