"""The SDK: each public class and its async twin, over drivers for embedded and remote sandboxes."""
