"""The client of `sandloop serve`. Of other packages, it must import only aiohttp, NumPy and pydantic."""
