"""The fork server imports this first, as it can be told only to import."""

from ..kit.launch import hush_torchao

hush_torchao()
