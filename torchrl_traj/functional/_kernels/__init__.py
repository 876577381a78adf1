"""Back ends. Each of ``plain``, ``cpu`` and ``gpu`` offers ``solve`` and ``ratio``."""
