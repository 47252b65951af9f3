"""The stand-in draws from the CPU's generator."""


def manual_seed(seed):
    assert isinstance(seed, int)


manual_seed_all = manual_seed
