#include "client/python/conversions.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/info_fields.h"
#include "client/optional_inputs.h"

namespace expertd::python {

namespace {

// Several times as quick as NumPy's `ctypes.data`.
void* AddressOf(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  void* const address = view.buf;
  PyBuffer_Release(&view);
  return address;
}

// From (owner, address, dtype, shape).
MutableTensorView ToView(nb::handle buffer) {
  const auto fields = nb::cast<nb::tuple>(buffer);
  MutableTensorView view = {nb::cast<DType>(fields[2]), nb::cast<Shape>(fields[3])};
  const nb::handle address = fields[1];
  auto* const data = static_cast<std::byte*>(address.is_none() ? AddressOf(fields[0])
                                                               : PyLong_AsVoidPtr(address.ptr()));
  std::size_t bytes = SizeOf(view.dtype);
  for (const std::int64_t extent : view.shape) bytes *= extent;
  if (data == nullptr && bytes > 0) Check({StatusCode::kInvalidArgument, "a tensor has no data"});
  view.bytes = {data, bytes};
  return view;
}

nb::dict FieldsOfServer(const ServerInfo& server) {
  nb::dict fields;
  ForEachServerField(server, [&](const char* name, const auto& value) { fields[name] = value; });
  fields["address"] = Text(server.address);
  fields["error"] = ToError(server.status);
  fields["ignored_because"] = Text(server.ignored_because);
  return fields;
}

}  // namespace

ForwardCall ToCall(const nb::tuple& request) {
  ForwardCall call = {.hidden_states = AsConst(ToView(request[1])),
                      .output = ToView(request[2]),
                      .routed_only = nb::cast<bool>(request[4]),
                      .allow_partial = nb::cast<bool>(request[5])};
  if (!nb::try_cast(request[0], call.layer)) {
    Check({StatusCode::kInvalidArgument,
           std::string("layer: expected a layer's number, got ") + nb::repr(request[0]).c_str()});
  }
  if (const auto inputs = nb::cast<nb::dict>(request[3]); !inputs.empty()) {
    for (const auto& [name, member] : kOptionalInputs) {
      if (inputs.contains(name)) call.*member = AsConst(ToView(inputs[name]));
    }
  }
  if (const nb::object routes = request[6]; !routes.is_none()) {
    call.routes_used = {ToView(routes[0]), ToView(routes[1])};
  }
  return call;
}

nb::dict ToFields(const ModelInfo& info) {
  nb::dict fields;
  ForEachModelField(info, [&](const char* name, const auto& value) { fields[name] = value; });
  fields["compute_dtype"] = nb::cast(info.compute_dtype).attr("name");
  fields["digests"] = info.digests;
  fields["missing_layers"] = info.missing_layers;
  nb::list servers;
  for (const ServerInfo& server : info.servers) servers.append(FieldsOfServer(server));
  fields["servers"] = servers;
  return fields;
}

}  // namespace expertd::python
