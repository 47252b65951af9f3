"""optimum-habana asks this which Gaudi it is on."""

import enum

synDeviceType = enum.Enum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"])


def _get_device_type():
    return synDeviceType.synDeviceGaudi2
