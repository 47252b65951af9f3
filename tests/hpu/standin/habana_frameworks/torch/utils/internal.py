import habana_frameworks

_is_lazy = habana_frameworks.lazy_by_environment()


def is_lazy():
    return _is_lazy
