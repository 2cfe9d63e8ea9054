STRIPPED_KEY: str

def identify(folder: str, /) -> tuple[str, set[str]]:
    """A whole checkpoint's fingerprint, and the names of the tensors that servers hold."""
