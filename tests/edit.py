"""Copies of GGUF files with changes."""

import gguf


def edited(source, out, metadata=(), tensors=()):
    """`metadata` and `tensors` map names to new values; None removes one. A tensor is an array, or (bytes, type)."""
    reader = gguf.GGUFReader(source)
    metadata = dict(metadata)
    tensors = dict(tensors)
    writer = gguf.GGUFWriter(
        out, metadata.pop("general.architecture", reader.fields["general.architecture"].contents())
    )
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture" and name not in metadata:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in metadata.items():
        if value is not None:
            same_kind = name in reader.fields and type(value) is type(reader.fields[name].contents())
            writer.add_key_value(
                name, value, *reader.fields[name].types if same_kind else [gguf.GGUFValueType.get_type(value)]
            )
    for name, tensor in ({t.name: (t.data, t.tensor_type) for t in reader.tensors} | tensors).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def decoded(source):
    """Every tensor in F32, by the `gguf` package."""
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(source).tensors}
