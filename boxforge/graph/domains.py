"""The ONNX domains of our ops, and of users'."""

DOMAIN, USER_DOMAIN = "boxforge", "boxforge.user"
