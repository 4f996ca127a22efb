"""The registered ops. They take checked, normalised arguments: a dim is never negative, and a set
of dims is a bit mask."""
