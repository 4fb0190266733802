from tilewise.onnx.execute import export_program as export_program
