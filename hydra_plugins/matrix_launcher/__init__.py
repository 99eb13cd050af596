"""`hydra/launcher=matrix`. Hydra runs this module at every start, whichever launcher is chosen."""

from hydra.core.config_store import ConfigStore

from matrix.integrations.hydra import config, launcher


class MatrixLauncher(launcher.SweepLauncher):
    """Hydra accepts only a launcher whose class is defined under `hydra_plugins`."""


ConfigStore.instance().store(
    group="hydra/launcher", name="matrix", node=config.LauncherConf, provider="matrix"
)
