"""The opt-in search for tiles: what may be tried, how it is timed, and where the winners are kept."""
