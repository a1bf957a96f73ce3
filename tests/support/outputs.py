"""Outputs of notebook cells."""


def printed(text):
    return [{"output_type": "stream", "name": "stdout", "text": text}]


def shown(data):
    return [{"output_type": "display_data", "data": data, "metadata": {}}]
