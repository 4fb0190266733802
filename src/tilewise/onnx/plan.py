from tilewise.onnx.execute import plan_program as plan_program
