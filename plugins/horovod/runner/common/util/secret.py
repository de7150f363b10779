import secrets

HOROVOD_SECRET_KEY = "HOROVOD_SECRET_KEY"


def make_secret_key() -> bytes:
    return secrets.token_bytes(32)
