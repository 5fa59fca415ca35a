// Starts the page. Each view wires itself up as it is imported.

import "./composer.js";
import "./decide.js";
import "./meter.js";
import "./sidebar.js";
import "./transcript.js";
import { isWriting } from "./generation.js";
import { followOtherTabs } from "./history.js";
import { drawIcons } from "./icons.js";
import { refreshModels } from "./models.js";
import { followAddress } from "./routes.js";

drawIcons(document);
followOtherTabs(isWriting);
followAddress();
refreshModels();
