from habana_frameworks.torch.utils import internal  # noqa: F401 (fixes the mode for the process)
