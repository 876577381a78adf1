"""Stores, which hold a buffer's steps and make every change to them.

``OwnStore`` is the store of a ``TrajectoryBuffer``. ``StockStore`` gives the same interface to a
*stock* buffer, which is one of TorchRL's own. The manual's page on the architecture defines *ring*,
*lane*, *cell*, *age* and the other words that these files use.
"""
