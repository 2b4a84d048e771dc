"""Networks of one architecture, trained in one program. Every array has a first axis of slots."""
