// TileLang's common.h includes CANN's host API, which device code does not use.
#pragma once
