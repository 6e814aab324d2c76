"""How the experts' ops keep their scratch from growing with a long sequence."""

MOST_TOKENS_AT_ONCE = 32768  # a longer call is cut up, or has only so many on the wire
_CHUNK_TOKENS = 16384


def token_chunks(tokens: int) -> list[slice]:
    """Nearly equal runs, for experts that are all on this rank."""
    count = 1 if tokens <= MOST_TOKENS_AT_ONCE else -(-tokens // _CHUNK_TOKENS)
    return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]
