"""The parts of an export, which `writer` puts together."""
