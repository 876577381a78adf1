"""``TrajectoryBuffer``, and the modules that implement its methods."""
