"""Converts tensors between layouts, such as NCHW and NHWC. For any process."""
