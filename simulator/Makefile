# Builds the stand-ins for NVIDIA's libraries. install.py runs this, and names the folders OUT, LIB and CUDA_INCLUDE.
SOURCES := $(wildcard ptx/instructions/*.cc ptx/*.cc driver/*.cc)
OBJECTS := $(SOURCES:%.cc=$(OUT)/%.o)
OTHER_LIBRARIES := cudart.so.13 cublas.so.13 cublasLt.so.13 cudnn.so.9 nccl.so.2 nvidia-ml.so.1

FLAGS := -std=c++20 -fPIC -fno-semantic-interposition -Wall -Wno-psabi -MMD -I. -isystem $(CUDA_INCLUDE)
# PTX's integers wrap, and its floats are rounded by each instruction.
FLAGS += -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno -fno-trapping-math
$(OUT)/driver/%.o: FLAGS += -O1
# The loops over a warp's lanes become vector instructions.
$(OUT)/ptx/%.o: FLAGS += -O2 -ftree-vectorize -fvect-cost-model=dynamic -march=native

all: $(OTHER_LIBRARIES:%=$(LIB)/lib%)

# A process that is running keeps the old file.
$(LIB)/libcuda.so.1: $(OBJECTS) $(OUT)/unknown_calls.o
	$(CXX) -shared -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -Wl,--no-undefined -o $@.new $^ -pthread
	mv $@.new $@

# The others are empty, and hand every look-up on to the driver's library.
$(OTHER_LIBRARIES:%=$(LIB)/lib%): | $(LIB)/libcuda.so.1
	$(CXX) -shared -Wl,-soname,$(@F) -Wl,--no-as-needed -o $@ $|

$(OUT)/unknown_calls.o: $(OUT)/unknown_calls.cc
	$(CXX) $(FLAGS) -c -o $@ $<

$(OUT)/%.o: %.cc Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c -o $@ $<

-include $(OBJECTS:.o=.d)
