"""Code that only keeps the rows of a released data position. A new run needs none of it.

A run keeps the version of its first start.

| Version | Reads otherwise than the next |
|---|---|
| 1 | Files are cut, and blocks filled, by stored bytes: line ends and unread columns count. |
| 2 | Its own units. Masks beside ids are ignored. Llama's ranks files are read as any other. |
"""
