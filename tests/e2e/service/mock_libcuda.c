// The few functions of NVIDIA's driver that describe the cards. The environment says what they are:
// MOCK_INIT is cuInit's result, MOCK_VERSION the driver's, and MOCK_CARDS has a digit for each
// card, its major compute capability. Nothing else works, so no context can be created.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kComputeCapabilityMajor = 75 };

int cuInit(unsigned flags) { return atoi(getenv("MOCK_INIT")); }

int cuDriverGetVersion(int* version) {
  *version = atoi(getenv("MOCK_VERSION"));
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = strlen(getenv("MOCK_CARDS"));
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "mock card %d", device);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == kComputeCapabilityMajor ? getenv("MOCK_CARDS")[device] - '0' : 0;
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = "mock failure";
  return 0;
}
