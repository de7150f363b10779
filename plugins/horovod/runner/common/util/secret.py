import secrets


def make_secret_key() -> bytes:
    return secrets.token_bytes(32)
